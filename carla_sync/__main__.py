from carla_sync.cli.main import main

main(prog_name="carla-sync")
