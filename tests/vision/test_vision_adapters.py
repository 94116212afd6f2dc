"""How the trainers' adapters tell pictures apart. tests/trainers has the trainers themselves."""

import torch
from PIL import Image

from rollout_engine.adapters.pictures import with_digests


def test_pictures_are_named_by_their_content():
    def described(colour=1, palette=(0, 0, 0, 9, 9, 9), frame=0.0, file=b"a"):
        image = Image.new("P", (2, 2), colour)
        image.putpalette(palette)
        clip = torch.zeros(600, 3, 2, 2)  # too long for its `repr`
        clip[300] = frame
        return repr(with_digests([{"image": image, "bytes": file}, (clip, {"fps": 2})]))

    changes = [{}, {"colour": 0}, {"palette": (0, 0, 0, 8, 8, 8)}, {"frame": 1.0}, {"file": b"b"}]
    assert len({described(**change) for change in changes * 2}) == len(changes)
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert with_digests(chat) == chat  # so a run on text keeps its noise
