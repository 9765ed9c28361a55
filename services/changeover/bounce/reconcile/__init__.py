"""The loop that carries out each app's plan, through the offer and SLA services."""
