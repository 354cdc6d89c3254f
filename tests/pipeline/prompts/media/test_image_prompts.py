"""Rows with images get the tokens of the checkpoint's own processor."""

import base64
import io
import json
from dataclasses import replace

import pyarrow as pa
import pytest
from PIL import Image

from pipeline.errors import JobError
from pipeline.prompts.media import images
from pipeline.prompts.prompt import PromptNeeds
from pipeline.prompts.recipe import build_prompts, make_prompts
from shardgen import Job, plan
from tests.support.prompts import built, models_of, real_template, recipe_of
from tests.support.vision import image_file, processor_of, vision_model

WIDE, TALL = image_file(0), image_file(1, 24, 48, "JPEG")
DATA_URL = f"data:image/png;base64,{base64.b64encode(WIDE).decode()}"
TEMPLATES = {
    "smolvlm": "smolvlm",
    "gemma3": "gemma3",
    "mistral3": "mistral_medium_3_5",
    "qwen3_vl": "qwen3_vl",
    "gemma4": "gemma4",
}


def vision(zoo, family="smolvlm"):
    return models_of(
        vision_model(zoo, family, chat_template=real_template(TEMPLATES[family]), max_position_embeddings=4096)
    )


def turn(*items, role="user"):
    """Of texts, and the bytes of images."""
    return {
        "role": role,
        "content": [
            {"type": "text", "text": item}
            if isinstance(item, str)
            else {"type": "image", "image": Image.open(io.BytesIO(item))}
            for item in items
        ],
    }


def stock(models, *turns):
    processor = processor_of(models.target.name)
    return list(processor.apply_chat_template(list(turns), add_generation_prompt=True, tokenize=True)[0])


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_column_of_images_goes_before_the_text(zoo, family):
    models, cells = vision(zoo, family), [[WIDE], [TALL, WIDE], [], None]
    prompts = built(models, [{"prompt": "What?", "photos": cell} for cell in cells], image_column="photos")
    for prompt, cell in zip(prompts, cells, strict=True):
        assert list(prompt.tokens) == stock(models, turn(*cell or (), "What?"))
        assert [image.content for image in prompt.images] == (cell or [])
    first, second = prompts[1].images
    for image, content in ((first, TALL), (second, WIDE)):
        alone = stock(models, turn(content))
        places = [place for place, token in enumerate(alone) if token == models.config.image_token_id]
        assert list(prompts[1].tokens[image.start : image.end]) == alone[places[0] : places[-1] + 1]
    assert first.end <= second.start
    assert first.key != second.key == prompts[0].images[0].key


def test_every_way_to_give_an_image(zoo, tmp_path):
    models, path = vision(zoo), str(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes(WIDE)
    cells = [path, f"file://{path}", DATA_URL, {"bytes": WIDE, "path": "gone.png"}, {"bytes": None, "path": path}]
    cells += [base64.b64encode(WIDE).decode(), base64.encodebytes(WIDE).decode()]
    prompts = [built(models, [{"prompt": "What?", "photo": cell}], image_column="photo")[0] for cell in cells]
    parts = [{"type": "image_url", "image_url": {"url": DATA_URL}}, {"type": "image", "path": path}, {"type": "image"}]
    chats = [[{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}] for part in parts]
    prompts += built(models, [{"messages": chat} for chat in chats[:2]])
    prompts += built(models, [{"messages": chats[2], "photos": [path]}], image_column="photos")
    lines = [{"url": "/v1/chat/completions", "body": json.dumps({"messages": chat})} for chat in chats[:2]]
    prompts += built(models, lines, is_batch=True)
    expected = stock(models, turn(WIDE, "What?"))
    for prompt in prompts:
        assert (list(prompt.tokens), [image.content for image in prompt.images]) == (expected, [WIDE])


def test_max_pixels_holds_for_columns_and_batch_lines(zoo):
    models, chat = vision(zoo, "qwen3_vl"), [{"role": "user", "content": [{"type": "image", "url": DATA_URL}]}]
    line = {"url": "/v1/chat/completions", "body": json.dumps({"messages": chat})}
    prompts = built(models, [{"prompt": "What?", "photo": WIDE}], image_column="photo", max_pixels=400)
    prompts += built(models, [line], is_batch=True, max_pixels=400)
    assert [prompt.images[0].grid for prompt in prompts] == [(1, 1, 3)] * 2


@pytest.mark.parametrize(
    ("family", "max_pixels", "message"),
    [("qwen3_vl", 63, "no image smaller than 64 pixels"), ("qwen3_vl", 64, "have no images"), (None, 64, "takes no")],
)
def test_max_pixels_is_refused_where_it_cannot_hold(zoo, family, max_pixels, message):
    name = vision(zoo, family).target.name if family else zoo.path()
    with pytest.raises(JobError, match=f"prompt.max_pixels: .*{message}"):
        plan(Job(model={"name": name}, prompt={"max_pixels": max_pixels}), pa.table({"prompt": ["What?"]}))


def test_each_page_of_a_tiff_is_an_image(zoo):
    models, pages = vision(zoo, "qwen3_vl"), [Image.open(io.BytesIO(page)) for page in (WIDE, TALL)]
    pages[0].save(fax := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:], compression="raw")
    (prompt,) = built(models, [{"prompt": "What?", "photos": [fax.getvalue(), WIDE]}], image_column="photos")
    assert list(prompt.tokens) == stock(models, turn(WIDE, TALL, WIDE, "What?"))
    seen = [Image.open(io.BytesIO(image.content)).tobytes() for image in prompt.images]
    assert seen == [page.tobytes() for page in (*pages, pages[0])]


def test_worked_examples_have_images(zoo, tmp_path):
    (tmp_path / "tall.jpg").write_bytes(TALL)
    (tmp_path / "worked.csv").write_text("photo,shape\ntall.jpg,tall\n")
    models, few_shot = vision(zoo), {"path": tmp_path / "worked.csv", "answer": "shape"}
    (prompt,) = built(models, [{"photo": WIDE}], PromptNeeds(ask="Shape?"), image_column="photo", few_shot=few_shot)
    assert list(prompt.tokens) == stock(
        models, turn(TALL, "Shape?"), turn("tall", role="assistant"), turn(WIDE, "Shape?")
    )
    assert [image.content for image in prompt.images] == [TALL, WIDE]


def test_without_a_chat_template_the_image_comes_first(zoo):
    models = vision(zoo, "qwen3_vl")
    (prompt,) = built(models, [{"photo": WIDE}], image_column="photo", template="A photo of", chat=False)
    text = "<|vision_start|><|image_pad|><|vision_end|>A photo of"
    inputs = processor_of(models.target.name)(images=[Image.open(io.BytesIO(WIDE))], text=[text], return_tensors="np")
    assert list(prompt.tokens) == inputs["input_ids"][0].tolist()


def test_a_bad_image_is_an_error_row(zoo, tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "cut.png").write_bytes(WIDE[:60])
    (tmp_path / "text.png").write_text("not found")
    cases = {
        f"{tmp_path}/gone.png": "there is no file",
        f"{tmp_path}/huge.png": "more than 64,000,000 pixels",
        f"{tmp_path}/cut.png": "it is damaged",
        f"{tmp_path}/text.png": "it is not an image",
        str(tmp_path): "cannot read",
        "a\0b": "a\0b",
        "data:image/png;base64,A": "not valid base64",
    }
    *errors, good = built(
        vision(zoo), [{"prompt": "a", "photo": cell} for cell in [*cases, DATA_URL]], image_column="photo"
    )
    for error, message in zip(errors, cases.values(), strict=True):
        assert message in error.message
    assert (errors[0].is_transient, len(good.images)) == (True, 1)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_rows_text_makes_no_placeholder(zoo, family):
    models = vision(zoo, family)
    text = "".join(models.tokenizer.get_added_vocab())
    clean, hostile, alone = built(
        models,
        [{"prompt": "a", "photo": WIDE}, {"prompt": text, "photo": WIDE}, {"prompt": text}],
        image_column="photo",
    )
    counts = [prompt.tokens.count(models.config.image_token_id) for prompt in (clean, hostile, alone)]
    assert counts == [counts[0], counts[0], 0]
    assert text in models.tokenizer.decode(list(hostile.tokens))


def test_truncation_spares_the_image_and_questions_share_its_decoding(zoo, monkeypatch):
    decoded = []
    monkeypatch.setattr(
        images, "open_image", lambda content: decoded.append(content) or Image.open(io.BytesIO(content))
    )
    models = replace(vision(zoo), context_length=120)
    row, asks = (
        {"prompt": "x" * 500, "photo": WIDE},
        [PromptNeeds(ask="Why?"), PromptNeeds(ask="Where?", continuations=("x",))],
    )
    prompts = make_prompts([recipe_of(models, [row], needs, image_column="photo", truncate="prompt") for needs in asks])
    for (prompt, _), ask in zip(build_prompts(prompts, [(0, row), (1, row)]), ("Why?", "Where?"), strict=True):
        room = 119 - len(stock(models, turn(WIDE, f"\n\n{ask}")))
        assert list(prompt.tokens) == stock(models, turn(WIDE, f"{'x' * room}\n\n{ask}"))
    assert decoded == [WIDE]


def test_a_model_that_takes_no_images_says_so(zoo):
    models = models_of(zoo.path())
    with pytest.raises(JobError, match=r"prompt\.image_column: .* \(llama\) takes no images"):
        built(models, [{"prompt": "a", "photo": WIDE}], image_column="photo")
    (error,) = built(models, [{"messages": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]}])
    assert "(llama) takes no images" in error.message
