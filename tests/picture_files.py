"""Pictures and clips as files and as data URLs."""

import base64
import io


def file_of(image, kind="PNG"):
    if isinstance(image, bytes):
        return image
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(value):
    """Of a picture, or of a list of frames."""
    head, files = ("video/jpeg", value) if isinstance(value, list) else ("image/png", [value])
    return f"data:{head};base64," + ",".join(base64.b64encode(file_of(f)).decode() for f in files)
