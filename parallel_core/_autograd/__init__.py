"""Where weight gradients go, and what backward computes again."""
