import sys

from dmsr_ros.cli import main

sys.exit(main())
