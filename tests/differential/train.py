"""The script of every job: `train.py NAME/BRIDGE STEPS`. It knows nothing of fkat."""

import sys

from differential.catalogue import cases
from differential.generated.kinds import generated_case
from differential.training import Training

if __name__ == "__main__":
    case = generated_case(sys.argv[1]) or cases()[sys.argv[1]]
    training = Training(case.bridge, int(sys.argv[2]))
    with case.around(training) as training.during:
        training.train(training)
    print("trained", training.step)
