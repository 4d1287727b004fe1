"""From a module and a loss to a graph, through torch.export."""
