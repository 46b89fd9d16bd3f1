"""What a run's logs show: signs of trouble, and a page of curves and samples."""
