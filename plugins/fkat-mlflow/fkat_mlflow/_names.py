"""Fits names and texts into MLflow's limits."""

import posixpath
import re
import zlib

MAX_KEY = 250
MAX_TAG = 5000  # newer servers take 8,000


def key(name: str) -> str:
    """The name itself if MLflow takes it. If not, the nearest one, with a checksum that keeps it distinct."""
    allowed = re.sub(r"[^\w/. :-]", "_", name)
    nearest = "/".join(re.sub(r"^\.\.|^\.$", "_", part) for part in allowed.split("/") if part)
    if nearest == name and len(name) <= MAX_KEY:
        return name
    return f"{nearest[: MAX_KEY - 9]}-{_checksum(name)}"


def artifact_path(name: str) -> str:
    """The path, without the characters that the server would read as parts of a URL. If changed, it gets a checksum."""
    allowed = re.sub(r"[#%?\x00-\x1f\ud800-\udfff]", "_", name)
    folder, file = posixpath.split(allowed)
    if posixpath.join(folder, file) == name:
        return name
    return posixpath.join(folder, f"{_checksum(name)}-{file}")


def tag_text(value: str) -> str:
    return value.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def whole_tag_path(name: str) -> str:
    """The artifact that holds the whole text of a tag which is too long."""
    without_slashes = key(key(name).replace("/", "|"))
    return f"tags/{without_slashes[-60:]}.txt"


def shortened(text: str, whole: str) -> str:
    """Cut the middle from a long tag, and name the artifact that has it `whole`. A traceback needs its end."""
    gap = f"\n[... the whole text is in the artifact {whole} ...]\n"
    half = (MAX_TAG - len(gap)) // 2
    return text[:half] + gap + text[-half:]


def _checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
