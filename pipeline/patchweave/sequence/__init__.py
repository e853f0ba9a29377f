"""Text and planned items to ids, attachment and loss masks."""

TEXT_RULES = 2  # raised whenever the same sample would get other ids or masks, so that datasets rewrite their text
