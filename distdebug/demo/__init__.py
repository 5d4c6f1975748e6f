"""`distdebug demo`: a recommender that trains well on one rank and fails on four."""
