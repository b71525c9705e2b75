"""Each op's public function, autograd Function and operators. `library.py` describes an op's file."""
