# Web documents for a cross-attention model. They are kept whole, because the loader draws a new window each epoch.
model: flamingo
store: tokens
overflow: keep
