"""What every analyzer does with timelines: group them by hardware, and compare their levels."""
