class Calibration:
    def __init__(self, x):
        pass
