from wcnn.cli import main

main()
