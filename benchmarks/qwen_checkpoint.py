"""Saves a Qwen2.5-VL config and processor, without weights: qwen_checkpoint.py TOKENIZER FOLDER

The classes and sizes are the published model's. The vocabulary is that of TOKENIZER, with Qwen's special tokens.
"""

import sys

import transformers as hf

MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SIZE = {"shortest_edge": 3136, "longest_edge": 12_845_056}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

if __name__ == "__main__":
    vocabulary, folder = sys.argv[1:]
    special = ["<|im_start|>", *MARKERS.values()]
    tokenizer = hf.Qwen2Tokenizer.from_pretrained(
        vocabulary, eos_token="<|im_end|>", extra_special_tokens=special, model_max_length=128_000
    )
    images, videos = hf.Qwen2VLImageProcessor(size=SIZE), hf.Qwen2VLVideoProcessor(size=SIZE)
    hf.Qwen2_5_VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder)
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    hf.Qwen2_5_VLConfig(
        text_config={"max_position_embeddings": 128_000, "rope_parameters": rope},
        vision_config={"tokens_per_second": 2},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in MARKERS.items()},
    ).save_pretrained(folder)
