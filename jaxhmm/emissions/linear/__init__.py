"""What emissions with a linear mean and Gaussian or Student t noise share."""
