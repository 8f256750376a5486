"""Get a checkpoint from a gated repository on Hugging Face, with the user's login."""

import contextlib
import os
from http import HTTPStatus
from pathlib import Path

from gpcalc.catalogue import isolated_atoms
from gpcalc.catalogue.entries import Entry
from gpcalc.errors import ModelError


def checkpoint_from_hub(entry: Entry) -> Path:
    """Return where the entry's checkpoint lies. The hub's own client downloads, checks and caches it."""
    return _from_hub(entry, entry.address)


def isolated_atoms_from_hub(entry: Entry) -> Path | None:
    """Return where the entry's table lies, if it has one and that can be had. Only a lone atom would miss it."""
    if entry.has_isolated_atoms:
        with contextlib.suppress(ModelError):
            return _from_hub(entry, f"references/{isolated_atoms.FILE_NAME}")
    return None


def _from_hub(entry: Entry, address: str) -> Path:
    """The cache is fairchem's, so gigabytes that its users have already fetched are not fetched again."""
    repository = entry.repository
    assert repository is not None
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError(f"{entry.name} is on Hugging Face: install gpcalc with its extra, gpcalc[uma]") from None
    cache = os.environ.get("FAIRCHEM_CACHE_DIR") or Path.home() / ".cache" / "fairchem"
    try:
        return Path(hf_hub_download(repository, address, cache_dir=cache))
    except Exception as error:  # the hub's client raises many kinds, which differ between its releases
        if _is_refusal(error) or _is_refusal(error.__cause__):
            raise ModelError(
                f"Hugging Face refused {entry.name}, whose repository is gated. Ask for access at "
                f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
            ) from error
        cause, _, _ = str(error).strip().partition("\n")
        raise ModelError(
            f"cannot fetch {entry.name} ({cause}). Where there is a network, download "
            f"{address} from https://huggingface.co/{repository} into a folder that GPCALC_MODELS names."
        ) from error


def _is_refusal(error: BaseException | None) -> bool:
    """Say whether the error carries a response in which the server denies access."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
