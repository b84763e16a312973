"""From a graph to groups, and from a group to loop nests."""
