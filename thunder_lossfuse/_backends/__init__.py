"""The work of a loss that touches N×V data. Everything per row belongs to the rules."""
