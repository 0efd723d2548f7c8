"""The operations of attention, recurrent layers and experts, which are added to a graph."""
