# Caption pairs as ViT-B/16 patch tokens, for a language model that takes `inputs_embeds`.
model: vit-b16
store: tokens
layout: inline
context: 2048
overflow: truncate
