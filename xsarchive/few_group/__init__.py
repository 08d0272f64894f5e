"""Few-group constants from the flux of a fine-group solve."""
