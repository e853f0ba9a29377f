"""Text and planned items to ids, attachment and loss masks."""
