"""Get a checkpoint from a gated repository on Hugging Face, with the user's login."""

import os
from http import HTTPStatus
from pathlib import Path

from gpcalc.catalogue.entries import Entry
from gpcalc.errors import ModelError


def from_hub(entry: Entry, repository: str) -> bytes:
    """Return the entry's checkpoint, which the hub's own client downloads, checks and caches.

    The cache is fairchem's, so gigabytes that its users have already fetched are not fetched again.
    """
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError(f"{entry.name} needs fairchem: install gpcalc with its extra, gpcalc[uma]") from None
    cache = os.environ.get("FAIRCHEM_CACHE_DIR") or Path.home() / ".cache" / "fairchem"
    try:
        return Path(hf_hub_download(repository, entry.address, cache_dir=cache)).read_bytes()
    except Exception as error:  # the hub's client raises many kinds, which differ between its releases
        if _is_refusal(error) or _is_refusal(error.__cause__):
            raise ModelError(
                f"Hugging Face refused {entry.name}, whose repository is gated. Ask for access at "
                f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
            ) from error
        cause, _, _ = str(error).strip().partition("\n")
        raise ModelError(
            f"cannot fetch {entry.name} ({cause}). Where there is a network, download "
            f"{entry.address} from https://huggingface.co/{repository} into a folder that GPCALC_MODELS names."
        ) from error


def _is_refusal(error: BaseException | None) -> bool:
    """Say whether the error carries a response in which the server denies access."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
