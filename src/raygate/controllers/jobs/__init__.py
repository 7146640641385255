"""Acts on jobs apart from any cluster: groups, builds and unwatched jobs."""
