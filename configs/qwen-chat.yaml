# Conversations for Qwen2.5-VL. Long videos lose resolution, and then frames, until they fit.
model: qwen2.5-vl
store: patches
context: 16k
overflow: fit
