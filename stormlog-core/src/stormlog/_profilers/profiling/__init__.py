"""The profilers and trackers. They share one meter, one ticker and one tracker."""
