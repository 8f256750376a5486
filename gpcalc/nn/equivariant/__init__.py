"""The layers of SevenNet, Nequix and MACE in plain torch. These definitions are what every back end must match."""
