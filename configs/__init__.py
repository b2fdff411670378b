"""The presets: YAML files that ship in the wheel as `wcnn.configs`."""
