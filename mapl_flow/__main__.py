from mapl_flow.cli import main

main()
