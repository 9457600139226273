"""The bundle format: its manifest, containers and chunks, with one reader and one writer."""
