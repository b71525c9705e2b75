"""Each op's public function: its checks, its choice of back end and its derivative."""
