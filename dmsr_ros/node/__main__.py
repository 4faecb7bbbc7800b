from dmsr_ros.node.main import main

raise SystemExit(main())
