"""Tell a checkpoint's family from its bytes. It needs no torch, so the driver refuses a file that is no model."""

import io
import pickletools
import zipfile

from gpcalc.catalogue.converted import check_converted, is_safetensors
from gpcalc.errors import ModelError

UMA_CLASS = "fairchem.core.units.mlip_unit.api.inference.MLIPInferenceCheckpoint"
DAMAGED = "it is truncated, damaged or not a PyTorch checkpoint"
FOREIGN = "it is not a checkpoint of a known family (SevenNet .pth, MACE .model, Nequix .nqx, UMA .pt)"

_LONGEST_HEADER = 1 << 20  # bytes of a Nequix file's first line


class ViewFile(io.RawIOBase):
    """`io.BytesIO` would copy a view, which may be gigabytes."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._content, self._position = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, len(self._content))[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = bytes(self._content[self._position : None if size < 0 else self._position + size])
        self._position += len(part)
        return part


def recognise(content: bytes | memoryview) -> str:
    """One of "converted", "nequix", "uma", "mace" and "sevennet"."""
    if is_safetensors(content):
        check_converted(content)
        return "converted"
    if content[:1] == b"{" and b'"hidden_irreps"' in bytes(content[:_LONGEST_HEADER]).partition(b"\n")[0]:
        return "nequix"
    pickled, kind = _pickle_in(content)
    if kind == UMA_CLASS:
        return "uma"
    if kind.startswith("mace."):
        return "mace"
    if kind.startswith("__torch__."):
        raise ModelError("it is compiled with TorchScript; use the file that it was compiled from")
    if b"model_state_dict" in pickled and b"config" in pickled:
        return "sevennet"
    raise ModelError(FOREIGN)


def _pickle_in(content: bytes | memoryview) -> tuple[bytes, str]:
    """The pickle in a file that torch.save wrote, and the class of its object if that comes first."""
    if content[:1] == b"\x80":  # before torch 1.6 there was no archive around it
        return bytes(content), ""
    try:
        with zipfile.ZipFile(ViewFile(content)) as archive:
            name = archive.namelist()[0].partition("/")[0] + "/data.pkl"
            pickled = archive.read(name)
        operation, argument, _ = next(item for item in pickletools.genops(pickled) if item[0].name != "PROTO")
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(DAMAGED) from error
    return pickled, str(argument).replace(" ", ".") if operation.name == "GLOBAL" else ""
