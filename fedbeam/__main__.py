from fedbeam.cli import main

main()
