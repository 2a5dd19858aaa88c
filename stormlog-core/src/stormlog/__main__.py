from stormlog._cli import main

main()
