"""The verbs that run Beam jobs. `fedbeam` exports them."""
