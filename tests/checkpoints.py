"""Tiny checkpoints of each family's real classes, saved as transformers saves them.

The templates are short ones that write what each family's published template writes for these conversations.
"""

import functools
import tempfile

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

WORDS = (
    "user assistant system model USER: ASSISTANT: User: Assistant: Frame Frame1: Frame12: You are provided the "
    "following series of frames from a video. <1.5 seconds> See:< 12 345 What is it? It is red. And now?\n\n"
    "Still red.\n\n\n\n a\n\n\nb  c"
)
TEXT = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "max_position_embeddings": 6000,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def each_part(image, video="''", text="p.text"):
    output = f"{image} if p.type == 'image' else {video} if p.type == 'video' else {text}"
    return f"{{% for p in m.content %}}{{{{ {output} }}}}{{% endfor %}}"


def each_of(kind, output):
    return f"{{% for p in m.content if p.type == '{kind}' %}}{{{{ {output} }}}}{{% endfor %}}"


def each_turn(body, prompt):
    return (
        f"{{% for m in messages %}}{body}{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


def chatml(content):
    return each_turn("<|im_start|>{{ m.role + '\n' }}" + content + "{{ '<|im_end|>\n' }}", "'<|im_start|>assistant\n'")


def byte_tokenizer(special, cls=hf.TokenizersBackend, **named):
    """Its merges cross the edges of pictures' text, as `\\n\\n\\n` and `:<` do in real vocabularies."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([WORDS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return wrapped(tokenizer, special, cls, named)


def piece_tokenizer(special, cls=hf.TokenizersBackend, **named):
    """As Llama's: a space goes before the text, and the tokenizer itself adds BOS."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator([WORDS], trainers.BpeTrainer(special_tokens=bytes_, show_progress=False))
    tokenizer = Tokenizer(tokenizer.model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(special)
    bos = named["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    return wrapped(tokenizer, special, cls, named)


def wrapped(tokenizer, special, cls, named):
    tokenizer.add_special_tokens(special)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        return cls.from_pretrained(folder, **named)


def smol(video):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = [*CHATML, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    # The larger Idefics3 checkpoints have no tokens for the tiles' places, and spell them out.
    special += ["<global-img>", *places] * video
    tokenizer = byte_tokenizer(
        special, bos_token="<|im_start|>", eos_token="<end_of_utterance>", pad_token="<|im_end|>"
    )
    template = "<|im_start|>" + each_turn(
        "{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
        + each_part("'<image>'")
        + "{{ '<end_of_utterance>\n' }}",
        "'Assistant:'",
    )
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    config = (hf.SmolVLMConfig if video else hf.Idefics3Config)(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    if not video:
        return config, hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), tokenizer, 4, template)
    videos = hf.SmolVLMVideoProcessor(**sizes, video_sampling={"fps": 1, "max_frames": 6, "video_size": sizes["size"]})
    return config, hf.SmolVLMProcessor(hf.SmolVLMImageProcessor(**sizes), tokenizer, videos, 4, template)


def llava(kind):
    tokenizer = piece_tokenizer(["<s>", "</s>", "<image>"], bos_token="<s>", eos_token="</s>")
    template = each_turn(
        "{% if m.role != 'system' %}{{ m.role.upper() + ': ' }}{% endif %}"
        + each_of("image", "'<image>\n'")
        + each_of("text", "p.text + ' '"),
        "'ASSISTANT:'",
    )
    is_clip = kind != "siglip"
    strategy = {"vision_feature_select_strategy": "default" if is_clip else "full"}
    vision = (hf.CLIPVisionConfig if is_clip else hf.SiglipVisionConfig)(
        **VISION, image_size=56 if is_clip else 64, patch_size=14
    )
    model = strategy | {"vision_config": vision, "text_config": hf.LlamaConfig(**TEXT)}
    model["image_token_index"] = tokenizer.convert_tokens_to_ids("<image>")
    rest = strategy | {"patch_size": 14, "num_additional_image_tokens": int(is_clip), "chat_template": template}
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    if kind == "next":
        canvases = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
        images = hf.LlavaNextImageProcessor(**sizes, **canvases)
        return hf.LlavaNextConfig(**model, **canvases), hf.LlavaNextProcessor(images, tokenizer, **rest)
    images = {
        "clip": lambda: hf.CLIPImageProcessor(**sizes),
        "padded": lambda: hf.LlavaImageProcessor(**sizes, do_pad=True),
        "siglip": lambda: hf.SiglipImageProcessor(size={"height": 64, "width": 64}),
    }[kind]()
    return hf.LlavaConfig(**model), hf.LlavaProcessor(images, tokenizer, **rest)


def onevision():
    tokenizer = byte_tokenizer([*CHATML, "<image>", "<video>"], hf.Qwen2Tokenizer, eos_token="<|im_end|>")
    template = each_turn(
        "<|im_start|>{{ m.role + ' ' }}"
        + each_of("image", "'<image>'")
        + each_of("video", "'<video>'")
        + each_of("text", "'\n' + p.text")
        + "<|im_end|>",
        "'<|im_start|>assistant\n'",
    )
    size = {"size": {"height": 48, "width": 48}}  # three patches of 14 px, and some pixels to spare
    canvases = {"image_grid_pinpoints": [[48 * i, 48 * j] for i in range(1, 5) for j in range(1, 5)]}
    ratio = {"vision_aspect_ratio": "anyres_max_9", "vision_feature_select_strategy": "full"}
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**VISION, image_size=48, patch_size=14),
        text_config=hf.Qwen2Config(**TEXT),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        **canvases | ratio,
    )
    images, videos = hf.LlavaOnevisionImageProcessor(**size, **canvases), hf.LlavaOnevisionVideoProcessor(**size)
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 9, chat_template=template, **ratio)


def internvl():
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = byte_tokenizer(
        [*CHATML, *named.values()], hf.Qwen2Tokenizer, eos_token="<|im_end|>", extra_special_tokens=named
    )
    config = hf.InternVLConfig(
        vision_config=VISION | {"image_size": 56, "patch_size": 14},
        text_config=TEXT | {"model_type": "qwen2"},
        image_token_id=tokenizer.context_image_token_id,
    )
    size = {"height": 56, "width": 56}
    images = hf.GotOcr2ImageProcessor(size=size, max_patches=6)
    videos = hf.InternVLVideoProcessor(size=size, image_mean=images.image_mean, image_std=images.image_std)
    template = chatml(each_part("'<IMG_CONTEXT>\n'", "'<video>\n'"))
    return config, hf.InternVLProcessor(images, tokenizer, videos, 4, template)


def gemma():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *named.values()]
    tokenizer = piece_tokenizer(special, hf.GemmaTokenizer, bos_token="<bos>", extra_special_tokens=named)
    template = (
        "{{ bos_token }}{% set lead = messages[0].content[0].text + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% set messages = messages[1:] if lead else messages %}"
    ) + each_turn(
        "<start_of_turn>{{ m.role.replace('assistant', 'model') + '\n' }}{{ lead if loop.first }}"
        + each_part("'<start_of_image>'", text="p.text | trim")
        + "{{ '<end_of_turn>\n' }}",
        "'<start_of_turn>model\n'",
    )
    config = hf.Gemma3Config(
        text_config=TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=VISION | {"image_size": 56, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, hf.Gemma3Processor(images, tokenizer, template, 4)


def pixtral(merge):
    special = ["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM]", "[/SYSTEM]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = byte_tokenizer(special, bos_token="<s>", eos_token="</s>")
    template = "{{ bos_token }}" + each_turn(
        "{{ {'system': '[SYSTEM]', 'user': '[INST]'}.get(m.role, '') }}"
        + each_part("'[IMG]'")
        + "{{ {'system': '[/SYSTEM]', 'user': '[/INST]'}.get(m.role, eos_token) }}",
        "''",
    )
    model = {
        "vision_config": hf.PixtralVisionConfig(**VISION, image_size=112, patch_size=14),
        "text_config": hf.MistralConfig(**TEXT),
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
    }
    config = hf.Mistral3Config(**model) if merge > 1 else hf.LlavaConfig(**model, vision_feature_select_strategy="full")
    images = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    return config, hf.PixtralProcessor(images, tokenizer, 14, merge, template)


def qwen(name):
    markers = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_tokenizer([*CHATML, *markers, "<|box_start|>"], hf.Qwen2Tokenizer, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    content = each_part(*(f"'<|vision_start|>{pad}<|vision_end|>'" for pad in markers[2:]))
    if name == "Qwen3_5":  # reasoning is shown in the last turn only, and is empty if there was none
        content = (
            f"{{% set text %}}{content}{{% endset %}}{{% set text = text | trim %}}"
            "{% if m.role != 'assistant' %}{{ text }}{% else %}{% set cut = text.split('</think>') %}"
            "{% if loop.last %}{{ '<think>\n' + (cut[0].split('<think>')[-1] | trim if cut[1] is defined else '') }}"
            "{{ '\n</think>\n\n' }}{% endif %}{{ cut[-1].lstrip('\n') }}{% endif %}"
        )
    is_third = name.startswith("Qwen3")
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.2} | {
        "Qwen2VL": {"embed_dim": 32},
        "Qwen2_5_VL": {"fullatt_block_indexes": [1], "tokens_per_second": 2},
        "Qwen3VL": {"deepstack_visual_indexes": [0, 1]},
    }.get(name, {})
    vision |= {"out_hidden_size": 32, "intermediate_size": 32} if name != "Qwen2VL" else {}
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2], "rope_theta": 100.0}}
    if name == "Qwen3_5":
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
        text |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    ids = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = getattr(hf, f"{name}Config")(
        text_config=text, vision_config=vision, **dict(zip(ids, tokenizer.convert_tokens_to_ids(markers), strict=True))
    )
    look = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3} if is_third else {}
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 20_000}, **look)
    videos = (hf.Qwen3VLVideoProcessor if is_third else hf.Qwen2VLVideoProcessor)(
        size={"shortest_edge": 3136, "longest_edge": 60_000 if is_third else 7000}
    )
    processor = hf.Qwen3VLProcessor if is_third else getattr(hf, f"{name}Processor")
    return config, processor(images, tokenizer, videos, chatml(content))


MAKERS = {
    "idefics3": functools.partial(smol, video=False),
    "smolvlm2": functools.partial(smol, video=True),
    "llava": functools.partial(llava, "clip"),
    "llava-padded": functools.partial(llava, "padded"),
    "llava-siglip": functools.partial(llava, "siglip"),
    "llava-next": functools.partial(llava, "next"),
    "onevision": onevision,
    "internvl": internvl,
    "gemma3": gemma,
    "pixtral": functools.partial(pixtral, 1),
    "mistral3": functools.partial(pixtral, 2),
    "qwen2-vl": functools.partial(qwen, "Qwen2VL"),
    "qwen2.5-vl": functools.partial(qwen, "Qwen2_5_VL"),
    "qwen3-vl": functools.partial(qwen, "Qwen3VL"),
    "qwen3.5": functools.partial(qwen, "Qwen3_5"),
}
WITH_VIDEO = ["smolvlm2", "onevision", "internvl", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"]

_FOLDER = tempfile.TemporaryDirectory(prefix="checkpoints-")


@functools.cache
def checkpoint(name):
    """The folder of a saved checkpoint, made once for a test run."""
    config, processor = MAKERS[name]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if not weight.any():  # Gemma's projector starts at zero, which would hide its pictures
            torch.nn.init.normal_(weight, std=0.2)
    folder = f"{_FOLDER.name}/{name}"
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
