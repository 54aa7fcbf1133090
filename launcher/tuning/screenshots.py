"""The synthetic screenshots that benchmarks and soak tests send."""

import base64
import io
from importlib.util import find_spec
from random import Random

from launcher.errors import LaunchError
from launcher.memory.image_layouts import Size
from launcher.planning.plan import Plan

SCREENSHOT_SIZE = Size(1920, 1080)

_NUM_WINDOWS = 6
_LINE_PIXELS = 18


def image_tokens(plan: Plan) -> int:
    """Return the image tokens of one screenshot, or raise if the plan takes no images."""
    model_spec = plan.fit.model_spec
    if not (vision := model_spec.vision):
        reason = model_spec.vision_off_reason or "the model has no vision tower"
        raise LaunchError(f"The image workload needs vision, which is off: {reason}.")
    return vision.layout.num_tokens(vision.layout.resized(SCREENSHOT_SIZE, vision.max_pixels))


def screenshot_url(seed: str, size: Size = SCREENSHOT_SIZE) -> str:
    """Return the data URL of a PNG with windows of text. Each seed gives another picture."""
    if not find_spec("PIL"):
        raise LaunchError("The image workload needs Pillow. Install mlx-launcher[vision].")
    from PIL import Image, ImageDraw, ImageFont

    random = Random(seed)
    image = Image.new("RGB", size, tuple(random.randbytes(3)))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default_imagefont()
    for _ in range(_NUM_WINDOWS):
        left, top = (random.randrange(side // 2) for side in size)
        bottom = top + size.height // 2
        draw.rectangle((left, top, left + size.width // 2, bottom), "white", "grey")
        for line_top in range(top + 4, bottom - _LINE_PIXELS, _LINE_PIXELS):
            draw.text((left + 4, line_top), random.randbytes(60).hex(" ", 3), "black", font)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
