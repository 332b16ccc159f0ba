"""From logits to tokens: penalties, processors, grammar masks, the draw, and logprobs."""
