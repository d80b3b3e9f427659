rig: small_rig.yaml
simulator: builtin
scenario: {duration: 0.5}
matrix: {seed: [1, 2, 3]}
