# Two frames a second, with long videos cut into consecutive clips that each fit the window.
model: vit-b16
store: patches
fps: 2
context: 32k
overflow: split
