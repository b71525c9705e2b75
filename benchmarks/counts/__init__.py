"""What an op does on a GPU, counted with no GPU: its launches, matrix flops, bytes and memory."""
