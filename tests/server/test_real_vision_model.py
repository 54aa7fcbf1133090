"""A real vision model from the hub, over HTTP."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.commands import serving
from tests.support.pictures import CHAT, saved, user

pytestmark = [pytest.mark.e2e, pytest.mark.linux]


def test_smolvlm_reads_a_drawn_word(download):
    sign = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(sign).text((200, 200), "PLANET", "black", ImageFont.load_default(90), "mm")
    one_tile = "--max-pixels", 512**2, "--prefill-step-size", 128
    model = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    with serving(model, *one_tile, env={"CXX": "g++"}) as server:
        messages = [user(CHAT, saved(sign), "What word is written in this image?")]
        answer = server.post(CHAT, messages=messages, max_tokens=16, temperature=0).json()
    print(answer)
    assert "planet" in answer["choices"][0]["message"]["content"].lower()
    assert answer["choices"][0]["finish_reason"] == "stop"
