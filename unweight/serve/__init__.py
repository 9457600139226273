"""An OpenAI-compatible chat server for one bundle, on FastAPI and uvicorn."""

from unweight.torch import require

for package in ("fastapi", "uvicorn", "transformers"):
    require(package, extra="serve")
