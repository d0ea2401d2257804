"""`loss_only`: a Hugging Face model that is compiled and returns no logits, so that its head can be fused."""
