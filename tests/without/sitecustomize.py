"""For `support.without`: make packages absent, in each Python that a test starts."""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ["WITHOUT_PACKAGES"].split()))
