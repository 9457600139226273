"""The fast paths of a decoder: the native engine on the CPU, and CUDA graphs on a GPU."""
