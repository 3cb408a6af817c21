"""Tools that produce the published figures. Neither experiment imports them."""
