"""A plain model: its folder, its safetensors and other files, and the Hub."""
