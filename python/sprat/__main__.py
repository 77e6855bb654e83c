from sprat.cli import main

raise SystemExit(main())
