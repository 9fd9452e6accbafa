"""Other versions of a checkpoint, and ways of putting them in the first one's place."""

from safetensors.torch import load_file, save

from moeray.checkpoint.files import ModelFiles
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.version import CheckpointVersion


def pinned(folder):
    return PinnedCheckpoint(CheckpointVersion.take(ModelFiles.find(str(folder))))


def tuned(path, change=lambda name, tensor: tensor.mul_(1.5)):
    """The bytes of a file with the same header as `path`, and other values."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        change(name, tensor)
    content, first = save(tensors, {"format": "pt"}), path.read_bytes()
    assert len(content) == len(first)
    assert content != first
    return content


def rename_over(path, content):
    (draft := path.with_name("draft")).write_bytes(content)
    draft.replace(path)
