"""gpcalc follows an input as LAMMPS itself does."""

from pathlib import Path

import pytest

from gpcalc import InputError
from gpcalc.coupling import syntax
from gpcalc.coupling.script import Script
from tests.helpers import slow

SAY = "append said.txt"
LOOPS = f"""
variable outer loop 3
label top  # a comment
  variable inner index a "b c" 'd#e'
  label within
    if "${{outer}} == 2" then "print 'left at ${{inner}}' {SAY}" "jump SELF out" "print never {SAY}"
    print "${{outer}} ${{inner}} # is no comment" {SAY}
    next inner
    jump SELF within
  label out
  variable inner delete
next outer
jump SELF top
print done {SAY}
"""
BRANCHES = f"""
variable i loop 4
label top
if "$i == 1" then "print one {SAY}" &
   elif "$i == 2" "print two {SAY}" "print again {SAY}" &
   elif $(v_i==3) "if 'a == a' then 'print nested {SAY}'" &
   else "print other {SAY}"
if "$i > 9" then "print never {SAY}"
next i
jump SELF top
"""
FILES = f"""
variable name string part.in
variable n loop 2
label top
include ${{name}}
include "${{name}}"
next n
jump SELF top
jump last.in middle
print never {SAY}
"""
WORDS = f'''
variable luck equal random(0,1,5)
variable verb string print
variable odd string "a#b"
${{verb}} $(v_luck:%.6f) {SAY}
print ${{luck}}${{odd}} {SAY}  # ${{undefined}}
print "con&
tinued" &
  {SAY}
# a comment goes on too &
print never {SAY}
print """two "lines"
  of ${{verb}}""" {SAY}
variable file string said.txt
print "it is 'so' $(1+1)" append ${{file}}
if “1 < 2” then “print curly {SAY}”
print "no line end" {SAY}'''


def follow(lammps, path):
    Script(lammps, lambda command: lammps.command(command.text)).run_file(path)


def said():
    text = Path("said.txt").read_text()
    Path("said.txt").unlink()
    return text


@pytest.mark.parametrize("text", [LOOPS, BRANCHES, FILES, WORDS], ids=["loops", "branches", "files", "words"])
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), slow("utf-8-sig", "\r\n"), slow("utf-16", "\r\n"), slow("utf-8", "\r")]
)
def test_the_same_commands_run_as_in_lammps(text, encoding, line_end, new_lammps):
    Path("part.in").write_text(f'print "part $n" {SAY}\njump SELF end\nprint never {SAY}\nlabel end\n')
    Path("last.in").write_text(f"print never {SAY}\nlabel middle\nprint last {SAY}\n")
    Path("clean.in").write_text(text, "utf-8")
    Path("saved.in").write_text(text, encoding, newline=line_end)
    new_lammps().file("clean.in")
    expected = said()
    follow(new_lammps(), "saved.in")
    assert said() == expected and "never" not in expected and expected.count("\n") > 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nprint &\n a\nnonsense 1", "in.bad, line 4: ERROR: Unknown command: nonsense 1"),
        ("print ${missing}", "in.bad, line 1: .*illegal variable missing"),
        ("print 'open", "in.bad, line 1: .*quote"),
        ("\njump SELF nowhere\nprint a", "in.bad, line 2: there is no label nowhere"),
        ("include absent.in", "in.bad, line 1: cannot read the LAMMPS input absent.in"),
        ("include in.bad", "does a file include itself"),
        ("if 1 then", "a branch of this if has no command"),
        ("if 1 'print a' 'print b'", "in.bad, line 1: .*Illegal if"),
        ("LammpS RestartT\0\1", "in.bad is not text"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, new_lammps):
    Path("in.bad").write_text(text)
    with pytest.raises(InputError, match=message):
        follow(new_lammps(), "in.bad")


def test_quit_leaves_the_clean_up_to_python(new_lammps):
    Path("in.quit").write_text('if "2 > 1" then "quit 3"\nnonsense')
    with pytest.raises(SystemExit) as caught:
        follow(new_lammps(), "in.quit")
    assert caught.value.code == 3


def test_joined_words_split_into_the_same():
    words = ["plain", "two words", "$x", "a#b", "it's", 'say "a"', "both ' and \" inside", ""]
    assert syntax.split(syntax.without_comment(syntax.join(words))) == words
